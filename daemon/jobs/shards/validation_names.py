import re


def looks_like_validation(name: str) -> bool:
    return bool({"val", "valid", "validation", "test"} & set(re.findall("[a-z]+", name.lower())))
