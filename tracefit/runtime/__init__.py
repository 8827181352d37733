"""What runs: the set-up inside `thunder.jit`, each call, and the bridge to autograd."""
