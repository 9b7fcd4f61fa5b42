import { FastCheck as fc } from "effect"
import mysql from "mysql2"
import pg from "pg"
import { describe, expect, it } from "vitest"
import { makeClassifier } from "../../src/driver/classify.js"
import { redact } from "../../src/driver/tokens.js"
import { mysqlSyntax } from "../../src/mysql2/dialect.js"
import { pgSyntax } from "../../src/pg/dialect.js"

const kindOf = (syntax) => (sql) => {
  const { plain, writes } = makeClassifier(syntax, ["myFn"])(sql)
  return !plain ? "needs a reset" : writes ? "write" : "read"
}

describe("what a text shows", () => {
  it.each([
    ["SELECT count(*), lower(a)::varchar(10) FROM t WHERE id IN (1, 2) AND x = 'set_config(' -- f()", "read"],
    ["WITH a AS (SELECT 1) (SELECT * FROM a) UNION (VALUES (2));", "read"],
    ["BEGIN; SET LOCAL role = x; COMMIT", "read"],
    ["SELECT $q$ '; SET x = 1 $q$, a @> b", "read"],
    ['INSERT INTO s."t" ("a") VALUES ($1) ON CONFLICT (a) DO UPDATE SET a = 1', "write"],
    ["SELECT * FROM t FOR SHARE", "write"],
    ['SELECT "myFn"(1), myfn(2)', "write"],
    ["SET ROLE x", "needs a reset"],
    ["select 1;set x=1", "needs a reset"],
    ["SELECT evil.count(1)", "needs a reset"],
    ['SELECT "set_config" /* */ (1)', "needs a reset"],
    ["INSERT INTO t SELECT f(1)", "needs a reset"],
    ["SELECT 1 INTO t", "needs a reset"],
    [String.raw`SELECT E'\'', f(1), ''`, "needs a reset"],
    ["SELECT /* /* */ ' */ f(1) -- '", "needs a reset"],
    ["CALL p", "needs a reset"]
  ])("PostgreSQL: %s", (sql, kind) => expect(kindOf(pgSyntax)(sql)).toBe(kind))

  it.each([
    ["SELECT @@version, 'a@b', `f(` # g()", "read"],
    ["INSERT IGNORE INTO `t` (a) VALUES (?) ON DUPLICATE KEY UPDATE a = VALUES(a)", "write"],
    ["SELECT 1--f(1)", "needs a reset"],
    ['SELECT "f"(1)', "needs a reset"],
    ["SET TRANSACTION READ ONLY", "needs a reset"],
    ["BEGIN NOT ATOMIC SET autocommit = 0; END", "needs a reset"]
  ])("MySQL: %s", (sql, kind) => expect(kindOf(mysqlSyntax)(sql)).toBe(kind))
})

describe("redaction", () => {
  it("keeps the shape of a statement", () => {
    expect(redact(`SELECT "a1", 'it''s', 1.5e3, $1\n  FROM t2 /* who */ WHERE b = $$x$$`, pgSyntax)).toBe(
      'SELECT "a1", ?, ?, $1 FROM t2 WHERE b = ?'
    )
  })

  it.each([
    ["PostgreSQL", pgSyntax, pg.escapeLiteral],
    ["MySQL", mysqlSyntax, mysql.escape]
  ])("lets no part of any escaped %s value through", (_, syntax, escape) => {
    const value = fc
      .array(fc.constantFrom("'", '"', "\\", "`", "$$", "--", "/*", "*/", "\n", " Z "))
      .map((parts) => `${parts.join("")}Z`)
    const hidden = (a, b) => !redact(`SELECT ${escape(a)} FROM t WHERE x = ${escape(b)}`, syntax).includes("Z")
    fc.assert(fc.property(value, value, hidden), { seed: 7, numRuns: 2_000 })
  })

  it("copes with a very large statement", () => {
    const sql = `INSERT INTO t VALUES ('${"x".repeat(5_000_000)}') /* ${"y".repeat(5_000_000)} */`
    expect([redact(sql, pgSyntax), kindOf(pgSyntax)(sql)]).toEqual(["INSERT INTO t VALUES (?)", "write"])
  })
})
