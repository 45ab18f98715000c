"""`python -m workers.access`, which the agent runs."""

from workers.access.main import main

main()
