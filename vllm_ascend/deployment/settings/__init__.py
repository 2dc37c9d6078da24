"""What becomes of each field of vLLM's configuration on Ascend.

table.py gives every field a class, rules.py defines the classes, and review.py applies them.
"""
