from support.cli import Cli


def test_init_takes_the_shared_options_and_its_next_command_keeps_them(tmp_path):
    cli = Cli(tmp_path)

    ran = cli("init", "-f", "desk/shop.yaml", "--bus", "shop.db")

    assert "cd desk\n" in ran.out and "-f shop.yaml --bus shop.db\n" in ran.out
    assert not (tmp_path / "desk/team.yaml").exists()
    assert cli("check", "-f", "desk/shop.yaml").code == 0
    assert cli("init", "-f", "app.py:team").code == 2
