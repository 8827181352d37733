"""Thunder's interpreter, mended for the length of one call. Where it would be silently wrong, it gives eager's
answer or refuses.
"""
