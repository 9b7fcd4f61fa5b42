// The parts that a cleaning is made of.
import { bind, closeStatement, EXECUTE, type Parameter, parse } from "../protocol/messages.js"
import type { Step } from "../protocol/Request.js"

export const FOUND_PREPARED = "effect-connection-pool: harmless; it drops what a routine has prepared"
/** Fails if SQL's PREPARE has left a statement. To drop those is slow, and so is done only where that happens. */
export const CHECK_PREPARED = `(SELECT ('${FOUND_PREPARED}: ' || from_sql)::int
  FROM pg_catalog.pg_prepared_statements WHERE from_sql LIMIT 1)`

/** In PL/pgSQL, with a variable `it`. Statements that a driver has named stay, since it goes on using them. */
export const DROP_PREPARED = `FOR it IN SELECT name FROM pg_catalog.pg_prepared_statements WHERE from_sql
  LOOP EXECUTE pg_catalog.format('DEALLOCATE %I', it); END LOOP;`

export const RESTORE_SETTINGS = "SELECT pg_catalog.set_config(key, value, false) FROM pg_catalog.json_each_text($1)"

export const NO_SUCH_STATEMENT = "26000"
/** Errors after which the same cleaning may work: its statements were dropped, a cancel struck, or an earlier one had failed. */
export const passingErrors = new Set<unknown>([NO_SUCH_STATEMENT, "57014", "25P02"])

/** The seed of `random()`, as a binary double. It is the last parameter, so only the Bind's end and an Execute follow. */
const SEED = Buffer.alloc(8)
const SEED_FROM_END = SEED.length + 2 + EXECUTE.length

/** A copy of a step's bytes, whose last statement is the one that calls `setseed($1)`. */
export const withNewSeed = (bytes: Buffer): Buffer => {
  const copy = Buffer.from(bytes)
  copy.writeDoubleBE(Math.random() * 2 - 1, copy.length - SEED_FROM_END)
  return copy
}

/** Statements that run after every loan. On a direct connection they are prepared once, and then run by name. */
export class OwnStatements<Name extends string> {
  /** Prepares each, in place of any statement that has its name. */
  readonly parseAll: Buffer

  constructor(
    private readonly prefix: string,
    private readonly texts: Readonly<Record<Name, string>>
  ) {
    const parseOne = ([name, text]: [string, string]): Array<Buffer> => [
      closeStatement(`${prefix}_${name}`),
      parse(`${prefix}_${name}`, text)
    ]
    this.parseAll = Buffer.concat(Object.entries<string>(texts).flatMap(parseOne))
  }

  withValues(named: boolean, name: Name, values: ReadonlyArray<Parameter>): Step {
    const messages = named ? [bind(`${this.prefix}_${name}`, values)] : [parse("", this.texts[name]), bind("", values)]
    return { bytes: Buffer.concat([...messages, EXECUTE]), count: 1 }
  }

  step(named: boolean, ...names: ReadonlyArray<Name>): Step {
    const steps = names.map((name) => this.withValues(named, name, this.texts[name].includes("setseed") ? [SEED] : []))
    return { bytes: Buffer.concat(steps.map(({ bytes }) => bytes)), count: names.length }
  }
}
