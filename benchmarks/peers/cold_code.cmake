# Included in llama.cpp's build. Code that no timed request runs is left unoptimised, to shorten the
# build: images and audio, chat templates, tools, the router and argument parsing. ggml, the llama
# library, the sampler and the server's path for a completion keep their release flags.
function(leave_cold_code_unoptimised)
  if(MSVC)
    return()
  endif()
  target_compile_options(mtmd PRIVATE -O0)

  file(GLOB_RECURSE common ${CMAKE_SOURCE_DIR}/common/*.cpp)
  list(FILTER common EXCLUDE REGEX "/common/(common|sampling|log|json)\\.cpp$")
  set_source_files_properties(${common} TARGET_DIRECTORY llama-common PROPERTIES COMPILE_OPTIONS -O0)

  file(GLOB server ${CMAKE_SOURCE_DIR}/tools/server/*.cpp)
  list(FILTER server INCLUDE REGEX "/server-(chat|connect|decision|mcp|models.*|realtime|tools)\\.cpp$")
  set_source_files_properties(${server} TARGET_DIRECTORY server-context PROPERTIES COMPILE_OPTIONS -O0)
endfunction()

cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL leave_cold_code_unoptimised)
