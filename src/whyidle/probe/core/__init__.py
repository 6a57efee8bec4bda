"""What every framework shares: steps, stack samples, the profiler window, trials, the journal."""
