import mysql from "mysql2"
import type { TemporaryState } from "../session/CannotClean.js"
import { type Run, type TextRow, tryAsking } from "../session/Wire.js"
import { makesTemporary } from "./repeats.js"

const created = /\btemporary\s+table\s+(?:if\s+not\s+exists\s+)?((?:`[^`]+`|[\w$.])+)/i

/** What is in the temporary tables that `texts` name. The server lists them only for an administrator. */
export const readTemporaryTables = async (run: Run, texts: ReadonlyArray<string>): Promise<TemporaryState> => {
  // The set-up may have dropped the table.
  const ask = async (text: string): Promise<TextRow> => (await tryAsking(run, { text })) ?? []
  const state = new Map<string, string | null>()
  for (const table of new Set(texts.flatMap((text) => created.exec(text)?.[1] ?? []))) {
    if (!makesTemporary.test((await ask(`SHOW CREATE TABLE ${table}`))[1] ?? "")) continue
    state.set(`the rows of ${table}`, (await ask(`SELECT COUNT(*) FROM ${table} LIMIT 1`))[0] ?? null)
    // By column, so that one with a clock in it hides nothing in the others.
    for (const [column] of await run({ text: `SHOW COLUMNS FROM ${table}` })) {
      const [sum = null] = await ask(`SELECT SUM(CRC32(${mysql.escapeId(column, true)})) FROM ${table} LIMIT 1`)
      state.set(`the values of ${table}.${column}`, sum)
    }
  }
  return state
}
