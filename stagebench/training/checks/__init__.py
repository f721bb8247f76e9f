"""What is checked about a run: users' mistakes, its memory, a trial of its step, and PyTorch's audit."""
