"""Reading and running jaxprs: one interpreter, the sinks and remat."""
