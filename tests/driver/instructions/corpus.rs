//! Reads `corpus.txt`, which explains its own notation, and makes a kernel of each case.

use super::values::Kind;

pub struct Case {
    /// What the GPU's answers are saved under. It leaves out the tolerance.
    pub name: String,
    pub result: Kind,
    pub inputs: Vec<Kind>,
    pub texture: Option<String>,
    /// In units of the last place, and as an absolute error.
    pub tolerance: Option<(f64, f64)>,
    ptx: String,
}

pub fn cases() -> Vec<Case> {
    let lines = include_str!("corpus.txt")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.flat_map(|line| expand(line, 1)).map(|line| Case::parse(&line)).collect()
}

/// Makes a line for each choice, of which the next has this `number`.
fn expand(line: &str, number: u32) -> Vec<String> {
    let Some((before, rest)) = line.split_once('<') else { return vec![line.into()] };
    let (choices, after) = rest.split_once('>').unwrap();
    let choices = choices.replace("\\,", "\0");
    let with = |choice: String| {
        format!("{before}{choice}{}", after.replace(&format!("${number}"), &choice))
    };
    choices
        .split(',')
        .flat_map(|choice| expand(&with(choice.replace('\0', ",")), number + 1))
        .collect()
}

impl Case {
    fn parse(line: &str) -> Self {
        let (name, tolerance) =
            line.split_once(" ~ ").map_or((line, None), |(name, rest)| (name, Some(rest)));
        let (head, ptx) = name.split_once(':').unwrap();
        let (kinds, texture) = head
            .split_once('|')
            .map_or((head, None), |(kinds, texture)| (kinds, Some(texture.into())));
        let mut inputs: Vec<_> = kinds.split_whitespace().map(|name| Kind(name.into())).collect();
        let tolerance = tolerance.map(|text| text.split_once(' ').unwrap_or((text, "0")));
        let tolerance =
            tolerance.map(|(ulps, absolute)| (ulps.parse().unwrap(), absolute.parse().unwrap()));
        Self {
            name: name.into(),
            result: inputs.remove(0),
            inputs,
            texture,
            tolerance,
            ptx: ptx.into(),
        }
    }

    /// Each thread has 64 bytes of `memory`: its cell, its four inputs, and its result.
    pub fn kernel(&self, number: usize) -> String {
        let declare = |kind: &Kind, name| {
            if kind.is_predicate() {
                format!(".reg .pred {name};")
            } else {
                format!(".reg .b{} {name};", kind.bits().max(16))
            }
        };
        let load = |((kind, name), offset): ((&Kind, char), usize)| match kind.is_predicate() {
            true => format!(
                "{} ld.global.u32 r, [cell+{offset}]; setp.ne.u32 {name}, r, 0;\n",
                declare(kind, name)
            ),
            false => format!(
                "{} ld.global.b{} {name}, [cell+{offset}];\n",
                declare(kind, name),
                kind.bits().max(16)
            ),
        };
        let loads = String::from_iter(
            self.inputs.iter().zip("abce".chars()).zip((16..).step_by(8)).map(load),
        );
        let store = match self.result.is_predicate() {
            true => "selp.u32 r, 1, 0, d; st.global.u32 [cell+48], r;".into(),
            false => format!("st.global.b{} [cell+48], d;", self.result.bits().max(16)),
        };
        format!(
            ".visible .entry case{number}(.param .u64 memory, .param .u64 texture) {{
            .reg .pred p, q; .reg .b16 h, k; .reg .b32 i, r, s, t, u; .reg .b64 v, w, cell, slot, object; {}
            .shared .align 16 .b8 slots[8192];
            ld.param.u64 cell, [memory]; ld.param.u64 object, [texture]; mov.u32 i, %tid.x;
            mad.wide.u32 cell, i, 64, cell; mov.u64 slot, slots; mad.wide.u32 slot, i, 16, slot;
            {loads} {}
            {store} ret;
            }}\n",
            declare(&self.result, 'd'),
            self.ptx
        )
    }
}
