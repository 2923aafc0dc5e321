"""The ranks of a job: starting them, their rendezvous, signals and the watchdog."""
