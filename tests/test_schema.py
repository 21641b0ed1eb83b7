from importlib import import_module

from flower_dsgdam.schema import Schema


def iter_subclasses(base_class):
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_every_schema_field_declares_its_stored_key():
    import_module("flower_dsgdam.deployment.preflight")
    import_module("flower_dsgdam.runtime.peer_service")
    for schema_class in iter_subclasses(Schema):
        for name, field in schema_class.model_fields.items():
            assert field.serialization_alias, f"{schema_class.__name__}.{name}"
