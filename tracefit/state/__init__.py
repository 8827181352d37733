"""The Python objects that a model can reach. One walk finds them, both to guard a trace and to swap its tensors."""
