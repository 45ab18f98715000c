"""Oracle Cloud Infrastructure, over HTTP that we sign ourselves."""
