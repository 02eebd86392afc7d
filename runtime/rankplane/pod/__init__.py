"""What rankers and towers share: the process, its admin API, and the lifecycle that follows an assignment."""
