cmake_minimum_required(VERSION 3.21)
project(rowmill LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(ROWMILL_PYTHON "Build the Python extension" ON)

# Python for Windows ships no C++ runtime, and an old one that another package loaded breaks mutexes.
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
if(MINGW)
  add_link_options(-static)
  if(CMAKE_SIZEOF_VOID_P EQUAL 8)  # Python 3.11's headers work this out only for MSVC
    add_compile_definitions(MS_WIN64=)
  endif()
endif()

find_package(Threads REQUIRED)
add_library(core STATIC
  csrc/batch.cpp csrc/blocks_ggml.cpp csrc/blocks_pack.cpp csrc/buffer.cpp csrc/cache.cpp
  csrc/dispatch.cpp csrc/experts.cpp csrc/head.cpp csrc/linear.cpp csrc/model.cpp csrc/pool.cpp
  csrc/recurrence.cpp csrc/rope.cpp csrc/rowwise.cpp csrc/sampling.cpp csrc/isa/portable.cpp)
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)

# Results are bit-identical across tilings only if the compiler fuses and reorders nothing itself.
if(MSVC)
  target_compile_options(core PRIVATE /fp:precise /permissive- /Zc:externConstexpr /bigobj)
else()
  target_compile_options(core PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall)
endif()

# Ask the compiler, since the host says nothing about a cross build.
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
function(targets result condition)
  check_cxx_source_compiles("#if !(${condition})\n#error\n#endif\nint main() {}" ${result})
endfunction()
targets(ROWMILL_X86 "defined(__x86_64__) || defined(_M_X64)")
targets(ROWMILL_NEON "defined(__aarch64__) || defined(_M_ARM64)")

if(ROWMILL_X86)
  target_compile_definitions(core PRIVATE ROWMILL_X86)
  target_sources(core PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp csrc/isa/avx512_vnni.cpp)
  if(MSVC)
    set(avx2 /arch:AVX2)
    set(avx512 /arch:AVX512)
    set(vnni $<$<CXX_COMPILER_ID:Clang>:-mavx512vnni>)
  else()
    set(avx2 -mavx2 -mf16c -mfma -mpopcnt)
    if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      # It spills with aligned moves to a stack that it aligns to only 16 bytes (GCC bug 54412).
      list(APPEND avx2 -Wa,-muse-unaligned-vector-move)
    endif()
    set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
    set(vnni -mavx512vnni)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # its own intrinsics trip this warning
      list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
    endif()
  endif()
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(csrc/isa/avx512_vnni.cpp
    PROPERTIES COMPILE_OPTIONS "${avx512};${vnni}")
  check_cxx_compiler_flag(-mavxvnni ROWMILL_AVX_VNNI)  # from GCC 11 and Clang 12
  if(ROWMILL_AVX_VNNI OR (CMAKE_CXX_COMPILER_ID STREQUAL "MSVC" AND MSVC_VERSION GREATER_EQUAL 1930))
    target_compile_definitions(core PRIVATE ROWMILL_AVX_VNNI)
    target_sources(core PRIVATE csrc/isa/avx_vnni.cpp)
    set_source_files_properties(csrc/isa/avx_vnni.cpp
      PROPERTIES COMPILE_OPTIONS "${avx2};$<$<BOOL:${ROWMILL_AVX_VNNI}>:-mavxvnni>")
  endif()
elseif(ROWMILL_NEON)
  target_compile_definitions(core PRIVATE ROWMILL_NEON)
  target_sources(core PRIVATE csrc/isa/neon.cpp)
  set(dot -march=armv8.2-a+dotprod)
  check_cxx_compiler_flag(${dot}+i8mm ROWMILL_NEON_BYTES)  # from GCC 10 and Clang 11
  if(ROWMILL_NEON_BYTES AND CMAKE_SYSTEM_NAME MATCHES "Linux|Darwin")
    target_compile_definitions(core PRIVATE ROWMILL_NEON_BYTES)
    target_sources(core PRIVATE csrc/isa/neon_dot.cpp csrc/isa/neon_i8mm.cpp)
    set_source_files_properties(csrc/isa/neon_dot.cpp PROPERTIES COMPILE_OPTIONS ${dot})
    set_source_files_properties(csrc/isa/neon_i8mm.cpp PROPERTIES COMPILE_OPTIONS ${dot}+i8mm)
  endif()
endif()

add_executable(pool_test EXCLUDE_FROM_ALL csrc/tests/pool_test.cpp)
target_link_libraries(pool_test PRIVATE core)

if(ROWMILL_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels STABLE_ABI NOSTRIP csrc/binding/module.cpp)
  target_link_libraries(_kernels PRIVATE core)
  install(TARGETS _kernels LIBRARY DESTINATION rowmill)
endif()
