import specdec

target = specdec.load_target("HuggingFaceTB/SmolLM2-360M-Instruct", weights="q8")
schema = {
    "type": "object",
    "properties": {"animal": {"type": "string", "maxLength": 20}, "legs": {"enum": [0, 2, 4]}},
    "required": ["animal", "legs"],
    "additionalProperties": False,
}
print(specdec.generate(target, "Describe a cat, in JSON.", json_schema=schema).text)
print(specdec.generate(target, "When did Apollo 11 land?", regex="[0-9]{4}").text)
