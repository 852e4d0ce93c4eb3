//! Keeps the page of settings true to their one definition.

use nearwire::Setting;

#[test]
fn the_page_has_every_setting_as_it_is_defined() {
    let row = |setting: &Setting| {
        let default = match setting.default_value() {
            "" => "unset".to_owned(),
            value => format!("`{value}`"),
        };
        format!("| `{}` | {default} | {} |\n", setting.name(), setting.about())
    };
    let table: String = Setting::all().iter().map(row).collect();
    let page = include_str!("../docs/settings.md");
    let found: String =
        page.split_inclusive('\n').filter(|it| it.starts_with("| `NEARWIRE_")).collect();
    assert!(found == table, "docs/settings.md should have these rows:\n{table}");
}
