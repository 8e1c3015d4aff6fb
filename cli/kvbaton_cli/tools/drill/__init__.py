"""`kvbaton drill`: injects faults under load, and checks every stream."""
