"""The backend for CUDA devices. Its plain operations also run on the CPU."""
