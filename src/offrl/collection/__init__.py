"""Making datasets: training behaviour policies online, and recording them."""
