"""The routes that turn text into tokens and back, in the dialects of vLLM and llama.cpp."""
