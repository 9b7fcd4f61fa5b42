// No server lists a session's temporary tables, prepared statements or locks for an ordinary user, so they are counted.
import type { Run } from "../../session/Wire.js"
import { makesTemporary, readCounters } from "./repeats.js"
import type { Step } from "./steps.js"

/** What a session has made since its last reset. */
export interface ObjectCounts {
  readonly tables: number
  /** Named locks, prepared statements, handlers, table locks and resource groups. */
  readonly others: ReadonlyArray<number>
}

const makesTable = /^\s*create\s+(or\s+replace\s+)?table\b/i

/**
 * Counting releases the session's named locks. `texts` are the statements that have run. `ownGroups` is how many times
 * the pool's own cleaning has set the resource group.
 */
export const countObjects = async (run: Run, texts: ReadonlyArray<string>, ownGroups = 0): Promise<ObjectCounts> => {
  const counters = await readCounters(
    run,
    "create_t|create_sequence|prepare_sql|dealloc_sql|ha_open|lock_tables|set_resource_group"
  )
  const count = (name: string): number => counters.get(name) ?? 0
  const locks = Number((await run({ text: "SELECT RELEASE_ALL_LOCKS() LIMIT 1" }))[0]![0])
  // Oracle's MySQL counts temporary tables with the others.
  const permanent = texts.filter((text) => makesTable.test(text)).length
  const prepared = count("prepare_sql") - count("dealloc_sql")
  return {
    tables:
      count("create_sequence") +
      (counters.get("create_temporary_table") ?? Math.max(0, count("create_table") - permanent)),
    others: [locks, prepared, count("ha_open"), count("lock_tables"), count("set_resource_group") - ownGroups]
  }
}

export const hasAny = ({ tables, others }: ObjectCounts): boolean => tables > 0 || others.some(Boolean)

/** Whether `tables` are all the temporary tables that the session has, given that it has `made` this many. */
export const areAllNamed = (
  steps: ReadonlyArray<Step>,
  {
    tables,
    objects: { tables: made },
    hiddenCode
  }: { readonly tables: Map<string, string>; readonly objects: ObjectCounts; readonly hiddenCode: ReadonlySet<Step> }
): boolean => {
  // Definitions are counted, because `t` and `db.t` may name the same table.
  if (new Set(tables.values()).size >= made) return true
  // That is how a set-up lists its tables, where a routine has made them. The routine may have dropped others again.
  if (steps.some(({ text }) => /^\s*show\s+create\s+table\b/i.test(text))) return tables.size > 0
  const madeByName = steps.filter(({ text }) => makesTemporary.test(text)).length
  // A routine can rename a table, and after a USE its name may lead elsewhere.
  return madeByName >= made && hiddenCode.size === 0 && !steps.some(({ text }) => /^\s*use\b/i.test(text))
}
