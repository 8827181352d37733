"""Patches of Thunder's bytecode interpreter, in force for one call.

Where the interpreter would be silently wrong, they give eager PyTorch's result or raise an error.
"""
