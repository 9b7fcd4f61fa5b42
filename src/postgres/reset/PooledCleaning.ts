import pg from "pg"
import type { Question } from "../connect/askEach.js"
import { type Step, step } from "../protocol/Request.js"
import { CHECK_SEQUENCES } from "./Sequences.js"
import { DROP_PREPARED, RESTORE_SETTINGS } from "./statements.js"

/** A loan may end in any role, so the cleaning can be a DO block only where everybody may run one. */
export const ALLOWS_DO: Question = {
  text: "SELECT pg_catalog.count(*) FROM pg_catalog.pg_language WHERE lanname = 'plpgsql' AND pg_catalog.has_language_privilege('public', oid, 'USAGE')",
  columns: 1
}

// The seed is made on the server, or each cleaning would be a new text in pg_stat_statements.
const USUAL = `RESET ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; EXECUTE 'CLOSE ALL'; UNLISTEN *; DISCARD TEMP;
  PERFORM pg_catalog.pg_advisory_unlock_all(),
    pg_catalog.setseed(pg_catalog.hashtext(pg_catalog.gen_random_uuid()::text) / 2147483648.0);
  ${DROP_PREPARED}`

const perform = (select: string): string => `${select.replace("SELECT", "PERFORM")};`

const sequenceParts = {
  kept: "",
  discarded: "DISCARD SEQUENCES;",
  /** It fails first if a sequence has a cache. */
  checked: `${perform(CHECK_SEQUENCES)} DISCARD SEQUENCES;`
}

/**
 * Behind a transaction pooler nothing can be prepared, and every transaction is cleaned before and after. So there the
 * cleaning is one statement, which does what the several of a direct connection do.
 */
export class PooledCleaning {
  private readonly known = new Map<string, Step>()

  /** `given` are the settings that the pooler keeps for this client, as JSON. */
  constructor(private readonly given: string | undefined) {}

  /** If it `commits`, the next transaction begins with the defaults that it has restored. */
  step(sequences: keyof typeof sequenceParts, commits: boolean): Step {
    const { known, given } = this
    const key = `${sequences} ${commits}`
    if (known.has(key)) return known.get(key)!
    const restore = given ? perform(RESTORE_SETTINGS.replace("$1", () => pg.escapeLiteral(given))) : ""
    const parts = [USUAL, sequenceParts[sequences], restore, commits ? "COMMIT;" : ""]
    const body = `DECLARE it pg_catalog.text; BEGIN ${parts.join(" ")} END`.replaceAll("\n", "")
    return known.set(key, { ...step(`DO ${pg.escapeLiteral(body)}`), cleans: true }).get(key)!
  }
}
