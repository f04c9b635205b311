"""What servers keep about the people who use them."""
