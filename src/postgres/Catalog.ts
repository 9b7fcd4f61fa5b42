import { type Step, step } from "./Packets.js"

const LIFETIME = 60_000
/** Objects that users have made, as opposed to those that come with the server. */
export const USERS_OWN = "oid > 16383"

const storedCode = ["proc", "rewrite", "attrdef", "policy", "constraint"]
  .map((name) => `SELECT code::text FROM pg_catalog.pg_${name} code WHERE ${USERS_OWN}`)
  .join(" UNION ALL ")

// Stored expressions name currval and lastval by their fixed ids.
const survey = step(String.raw`SELECT
  EXISTS (SELECT FROM pg_catalog.pg_proc
    WHERE ${USERS_OWN} AND prosrc ILIKE '%prepare%' AND prosrc ~* E'\\mprepare\\s[^;]*\\mas\\M'),
  EXISTS (SELECT FROM pg_catalog.pg_sequence WHERE seqcache > 1) AND NOT EXISTS (
    SELECT FROM (${storedCode}) stored WHERE code ~* 'currval|lastval|:funcid (1575|2559) '),
  EXISTS (SELECT FROM pg_catalog.pg_proc JOIN pg_catalog.pg_language language ON language.oid = prolang
    WHERE pg_proc.${USERS_OWN} AND (prosrc ~* 'listen|hold|execute' OR lanispl AND lanname <> 'plpgsql'))`)

/** What one pool knows of its database's stored code, which decides whether some costly steps of a cleaning are needed. */
export class Catalog {
  private surveyedAt = -Infinity
  private routinesPrepare = false
  private routinesListen = true
  private cachesUnread = false
  private statementsReadSequences = false

  /** A routine can leave a prepared statement behind. */
  get mayPrepare(): boolean {
    return this.routinesPrepare
  }

  /** A routine can leave a cursor or a channel behind when its transaction has ended. */
  get mayListenOrHold(): boolean {
    return this.routinesListen
  }

  /**
   * Forgetting a session's last sequence values also throws away those that it has cached. They are kept as long as
   * nothing can read the last values.
   */
  get sparesSequences(): boolean {
    return this.cachesUnread && !this.statementsReadSequences
  }

  sequencesAreRead(): void {
    this.statementsReadSequences = true
  }

  /** The step that brings it up to date, if one is due. */
  survey(now: number, changed: boolean): Step | undefined {
    if (!changed && now - this.surveyedAt < LIFETIME) return undefined
    this.surveyedAt = now
    return {
      ...survey,
      cleans: true,
      onRow: ([prepares, unread, listens]) => {
        this.routinesPrepare = prepares === "t"
        this.routinesListen = listens === "t"
        this.cachesUnread = unread === "t"
      }
    }
  }
}
