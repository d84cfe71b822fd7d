"""How code runs: control flow, compiling, staging, threads and replication. It holds no statistics."""
