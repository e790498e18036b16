"""The worker: an agent that follows the leader, and a keeper that runs the jobs and outlives the agent."""
