import { split } from "./split.js"

const set = /^\s*set\s+(?:(?:local|session)\s+)?(time\s+zone|[\w$."]+)/i
const setConfig = /\bset_config\s*\(\s*(?:'([^']*)'|\$(\d+))/gi
const aliases: Readonly<Record<string, string>> = { schema: "search_path", authorization: "role" }

/** The names of the PostgreSQL settings that a text sets itself, as opposed to through a routine. */
export const settingsIn = (sql: string, values: ReadonlyArray<unknown> = []): Array<string> => {
  const named = (split(sql, "postgres") ?? []).flatMap(({ head, text }): Array<unknown> => {
    if (head.startsWith("set ")) return [set.exec(text.slice(text.search(/\bset\s/i)))?.[1]]
    return head.startsWith("select ")
      ? [...text.matchAll(setConfig)].map((it) => it[1] ?? values[Number(it[2]) - 1])
      : []
  })
  return named
    .filter((name) => typeof name === "string")
    .map((name) => name.toLowerCase().replace(/["\s]/g, ""))
    .map((name) => aliases[name] ?? name)
}
