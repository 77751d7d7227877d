from support.gateway import Gateway

TEAM = {"agents": {"a": {"instructions": "A"}}}


async def test_the_page_is_told_the_callers_rights(tmp_path):
    async with Gateway(tmp_path, TEAM, actors=False) as gateway:
        gateway.bind("ann", "acme", ["read"])

        async def rights(identity):
            may = (await gateway.http(identity).get("/console/api/me")).json()["may"]
            return {right for right, has in may.items() if has}

        assert await rights("alice") == {"submit", "cancel"}
        assert await rights("auditor") == {"see_all", "see_prompts", "see_usage", "monitor"}
        assert await rights("ann") == {"see_all", "see_prompts", "see_usage"}
        assert await rights("boss") & {"submit", "cancel", "decide"} == {"cancel", "decide"}
