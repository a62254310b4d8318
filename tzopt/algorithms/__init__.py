"""Update rules that torch lacks."""
