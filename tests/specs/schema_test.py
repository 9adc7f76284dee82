"""Holds the JSON Schema to the specs that spec_test.cpp holds the parser to."""

import json
import unittest
from pathlib import Path

from jsonschema import Draft202012Validator

HERE = Path(__file__).resolve().parent
SPECS = HERE.parents[1] / "specs"
SCHEMA = json.loads((SPECS / "spec.schema.json").read_text())


class SchemaTest(unittest.TestCase):
    def assert_verdict(self, texts: list[str], *, valid: bool) -> None:
        self.assertTrue(texts)
        for text in texts:
            with self.subTest(text):
                errors = [error.message for error in Draft202012Validator(SCHEMA).iter_errors(json.loads(text))]
                self.assertEqual(not errors, valid, errors)

    def test_is_a_valid_schema(self) -> None:
        Draft202012Validator.check_schema(SCHEMA)

    def test_takes_the_models(self) -> None:
        self.assert_verdict([path.read_text() for path in (SPECS / "models").glob("*.json")], valid=True)

    def test_takes_the_good_specs(self) -> None:
        self.assert_verdict((HERE / "good_specs.jsonl").read_text().splitlines(), valid=True)

    def test_refuses_the_bad_specs(self) -> None:
        self.assert_verdict((HERE / "bad_specs.jsonl").read_text().splitlines(), valid=False)


if __name__ == "__main__":
    unittest.main()
