"""What any command needs of its terminal."""
