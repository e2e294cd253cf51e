"""Builds library models that are not in the zoo, from the names timm:NAME, torchvision:NAME and hf:REPO."""
