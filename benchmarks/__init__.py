"""Tailrace beside llama.cpp and OpenVINO. The commands are compare, accuracy, serving and footprint."""
