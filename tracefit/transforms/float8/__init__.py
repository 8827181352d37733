"""`Float8Matmul`: choosing the matmuls, casting their operands once, and lowering them to scaled matmuls."""
