"""Compiles FX graphs: AOTAutograd's, and those of exported programs."""
