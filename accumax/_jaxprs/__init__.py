"""All that reads or runs a jaxpr: one interpreter, and the rules that rewrite a program with it."""
