"""The backend on our own C++ kernels, whose sources are in csrc/."""
