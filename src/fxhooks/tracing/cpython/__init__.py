"""All that depends on the interpreter: patching, bytecode, frames and the profile function."""
