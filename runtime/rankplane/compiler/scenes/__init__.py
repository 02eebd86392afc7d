"""From a release's scenes to schedules of stages."""
