"""MiniMax-M3 and M3.1, and the DSpark draft that comes with M3.1."""
