"""Llama and Qwen models, split over the ranks of a pipeline."""
