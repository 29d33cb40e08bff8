"""--rescue and `ddpwatch.resume`, inside a rank. It is imported only when one of them is used."""
