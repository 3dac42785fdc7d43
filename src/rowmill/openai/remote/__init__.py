"""--url: an executor whose model is at an OpenAI-compatible server."""
