"""Speed on a CPU, beside stock TRL and other peers, and on large inputs."""
