"""Writes a merged model as a GGUF file, for llama.cpp and Ollama. Importing this loads torch."""

from .export import GgufExport

__all__ = ["GgufExport"]
