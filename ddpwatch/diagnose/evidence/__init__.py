"""What the ranks' samples show, before any verdict is drawn from them."""
