// Finds settings that have no effect, such as a SET as the last statement of a loan, which the cleaning then undoes.
import { readContents } from "./contents.js"
import type { Part } from "./split.js"
import type { Syntax } from "./tokens.js"

/** Once something has run under a setting, a later `SET` is taken to be putting it back. */
export type SettingsUse = "none" | "unused" | "used"

const heads: Record<Syntax, RegExp> = {
  postgres:
    /^(set (?!(local|transaction|constraints) (?!\.))|listen |prepare (?!transaction )|create (\w+ )?temp(orary)? )/,
  mysql: /^(set (?!global|persist|password|default role|statement|@@ (global|persist))|use |prepare |create temporary )/
}

const NONE = new Set<string>()
const argument = String.raw`\s*(?:'[^']*'|\$\d+)(?:::\w+)?\s*`
const call = String.raw`\s*(?:pg_catalog\.)?set_config\s*\(${argument},${argument},\s*false\s*\)(?:\s+as\s+\w+)?\s*`
const selectsSetConfig = new RegExp(String.raw`\bselect${call}(?:,${call})*;?\s*$`, "i")

/** Exceptions: a statement that only restores a default, or that also changes data or a global setting. */
const exceptions: Record<Syntax, RegExp> = {
  postgres: /^\s*(set\b.*\b(default|none)\s*$|create\b.*\b(insert|update|delete)\b)/is,
  mysql: /^\s*set\b.*(\bdefault\s*$|\b(global|persist)\b)/is
}

/** Whether all that this statement does is to change the session. */
export const setsSession = ({ head, text }: Part, syntax: Syntax): boolean => {
  if (head.startsWith("declare ")) return /\bwith\s+hold\s+for\b/i.test(text)
  if (head.startsWith("select ") && /^[^']*\binto\s+temp(orary)?\s/i.test(text)) return syntax === "postgres"
  if (head.startsWith("select ")) return /^select (pg_catalog \. )?set_config/.test(head) && selectsSetConfig.test(text)
  return (
    heads[syntax].test(head) &&
    !exceptions[syntax].test(text) &&
    !(head.startsWith("set ") && readContents(text, syntax, NONE).callsRoutine)
  )
}

export const nextSettingsUse = (
  before: SettingsUse,
  next: { readonly settingsUse: SettingsUse; readonly onlySets: boolean }
): SettingsUse => {
  if (before === "none") return next.settingsUse
  return before === "unused" && next.onlySets ? "unused" : "used"
}
