"""Hugging Face's trainers with a parallelized model, whose ranks count as one process."""
