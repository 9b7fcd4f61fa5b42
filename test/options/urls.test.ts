import { afterEach, beforeEach, describe, expect, it, onTestFinished, vi } from "vitest"
import pg from "pg"
import { planMysql } from "../../src/mysql/connect/plan.js"
import { planPg } from "../../src/postgres/connect/plan.js"

const summary = ({ target, config, urlPassword, urlOptions }) => ({
  ...config,
  ...urlOptions,
  hosts: target.endpoints.map(({ host, port }) => `${host} ${port}`).join(),
  role: target.role,
  password: urlPassword
})

beforeEach(() => {
  for (const name of Object.keys(process.env)) if (name.startsWith("PG")) vi.stubEnv(name, undefined)
})
afterEach(() => vi.unstubAllEnvs())

describe("PostgreSQL URLs", () => {
  it.each([
    [
      "postgres://u:p@db.example/app",
      { hosts: "db.example 5432", user: "u", password: "p", database: "app", ssl: false, role: "any" }
    ],
    [
      " postgresql://u.ref:p%40%2F@db.example:6543/app?pgbouncer=true&schema=public\r\n",
      { user: "u.ref", password: "p@/" }
    ],
    ["postgres://u@corp:p@ss 100%@db.example/my%20db", { user: "u@corp", password: "p@ss 100%", database: "my db" }],
    [
      "postgres://u@db.example/d?sslmode=require&channel_binding=require&options=endpoint%3Dep-1",
      { ssl: {}, enableChannelBinding: true, options: "endpoint=ep-1" }
    ],
    ["postgres://db.example/d?sslmode=verify-full&sslrootcert=system", { ssl: {} }],
    ["postgres://db.example/d?uselibpqcompat=true&sslmode=require", { ssl: { rejectUnauthorized: false } }],
    ["jdbc:postgresql://db.example/d?user=a@b&password=p&ssl=true", { user: "a@b", password: "p", ssl: {} }],
    ["postgres://a.example:1,[::1]:2,c.example/d", { hosts: "a.example 1,::1 2,c.example 5432", role: "read-write" }],
    [
      "postgres:///d?host=a.example,b.example&port=1,2&target_session_attrs=any",
      { hosts: "a.example 1,b.example 2", role: "any" }
    ],
    ["postgres://db.example:1/d?port=2&sslmode=&user=", { hosts: "db.example 2", ssl: false }],
    ["postgres://db.example:1/d?port=", { hosts: "db.example 1" }],
    ["postgres://db.example/d?query_timeout=1500&connect_timeout=5", { queryTimeout: 1_500, connectTimeout: 5_000 }],
    ["postgres://db.example/d?query_timeout=0", { queryTimeout: Infinity }],
    ["socket:/run/my%20pg?db=d&encoding=utf8", { hosts: "/run/my pg 5432", database: "d", client_encoding: "utf8" }],
    ["socket://u:p@/run/pg?db=d&port=6", { hosts: "/run/pg 6", user: "u", password: "p", database: "d" }],
    ["/run/pg d", { hosts: "/run/pg 5432", database: "d" }],
    ["postgres://db.example/d?sslMode=Verify-Full", { ssl: { rejectUnauthorized: true } }],
    ["postgres://db.example/d?requiressl=1&ssl_min_protocol_version=TLSv1.3", { ssl: { minVersion: "TLSv1.3" } }],
    ["postgres://u:p@/d?host=/cloudsql/project:region:db", { hosts: "/cloudsql/project:region:db 5432" }]
  ])("%s", (url, expected) => expect(summary(planPg({ url }))).toMatchObject(expected))

  it.each([
    "",
    "db.example/app",
    '"postgres://u:hunter2@db.example/app"',
    "mysql://u:hunter2@db.example/app",
    "postgres://u:hunter2#x@db.example/app",
    "postgres://u:12/hunter2@db.example/app",
    "postgres://u:12?hunter2@db.example/app",
    "postgres://u:12?a=hunter2@db.example/app",
    "postgres://u:hunter2@db.example:port/app"
  ])("refuses %s without repeating it", (url) => {
    expect(() => planPg({ url })).toThrow(/^Option url is not of the form(?!.*hunter2)/)
  })

  it("names a bad parameter", () => {
    expect(() => planPg({ url: "postgres://db.example/d?sslmode=on" })).toThrow(/sslmode.*verify-full/)
    expect(() => planPg({ url: "postgres://db.example/d?sslrootcert=missing.pem" })).toThrow(/sslrootcert.*missing.pem/)
  })

  it.each(["sslfactory=x", "sslcrldir=x", "require_auth=scram-sha-256", "gssencmode=require", "channel_binding=yes"])(
    "refuses %s by name",
    (param) => expect(() => planPg({ url: `postgres://db.example/d?${param}` })).toThrow(param.split("=")[0])
  )

  it("is never weaker than the URL or pg's defaults ask", () => {
    const ssl = (query, options) => planPg({ url: `postgres://db.example/d?${query}`, ...options }).config.ssl
    expect(ssl("sslmode=verify-ca")).toEqual({ rejectUnauthorized: true })
    expect(ssl("sslmode=require&uselibpqcompat=true", { ssl: { ca: "mine" } })).toMatchObject({
      rejectUnauthorized: true
    })
    expect(() => ssl("sslmode=verify-full", { ssl: { rejectUnauthorized: false } })).toThrow("Remove one")
    pg.defaults.ssl = true
    onTestFinished(() => void (pg.defaults.ssl = false))
    expect([ssl(""), ssl("sslmode=disable"), ssl("", { ssl: false })]).toEqual([{}, false, false])
  })

  it("does not turn TLS on for a certificate in the environment alone", () => {
    vi.stubEnv("PGSSLROOTCERT", "missing.pem")
    expect(planPg({}).config.ssl).toBe(false)
  })

  it("takes the URL first, then the fields, then the PG variables", () => {
    for (const [name, value] of Object.entries({ PGHOST: "a.example,b.example", PGPORT: "1", PGSSLMODE: "no-verify" }))
      vi.stubEnv(name, value)
    expect(summary(planPg({}))).toMatchObject({ hosts: "a.example 1,b.example 1", ssl: { rejectUnauthorized: false } })
    expect(summary(planPg({ host: "c.example", ssl: false }))).toMatchObject({ hosts: "c.example 1", ssl: false })
    expect(summary(planPg({ url: "postgres://d.example:2", host: "c.example", user: "u" }))).toMatchObject({
      hosts: "d.example 2",
      user: "u"
    })
  })
})

describe("MySQL URLs", () => {
  it.each([
    ["mysql://u:p@db.example/app", { hosts: "db.example 3306", user: "u", password: "p", database: "app", ssl: false }],
    ["mysql://db.example:25060/app?ssl-mode=REQUIRED", { hosts: "db.example 25060", ssl: { verifyIdentity: false } }],
    ["mariadb://db.example/app?sslaccept=strict", { ssl: { verifyIdentity: true } }],
    [
      'mysql://db.example/app?ssl={"rejectUnauthorized":true}&timezone=Z',
      { ssl: { rejectUnauthorized: true }, timezone: "Z" }
    ],
    ["mysql://u@localhost/app?socket=/run/mysqld/mysqld.sock", { hosts: "/run/mysqld/mysqld.sock 3306" }],
    ["mysql://u:p@db.example/app@replica?port=7", { hosts: "db.example 7", password: "p", database: "app@replica" }],
    [
      "mysql://db.example/app?connectionLimit=3&connectTimeout=900&ssl-mode=",
      { maxSize: 3, connectTimeout: 900, ssl: false }
    ],
    [
      "mysql://db.example/app?ssl=Amazon%20RDS&sslmode=VERIFY_IDENTITY",
      { ssl: { ca: expect.any(Array), verifyIdentity: true } }
    ],
    ["mysql://db.example/app?ssl_mode=VERIFY_CA", { ssl: { verifyIdentity: true } }],
    ["jdbc:mysql://db.example/app?useSSL=true&verifyServerCertificate=false", { ssl: { rejectUnauthorized: false } }],
    ["jdbc:mysql://db.example/app?useSSL=false&verifyServerCertificate=false", { ssl: false }]
  ])("%s", (url, expected) => expect(summary(planMysql({ url }))).toMatchObject(expected))

  it("takes a URL's parameter over a field, and a field over uri, as mysql2 does", () => {
    const [address, fields] = [
      "mysql://u:p@db.example/app?timezone=Z&dateStrings=false",
      { dateStrings: true, database: "other" }
    ]
    expect(summary(planMysql({ url: address, ...fields }))).toMatchObject({ dateStrings: false, database: "app" })
    expect(summary(planMysql({ uri: address, ...fields }))).toMatchObject({
      ...fields,
      timezone: "Z",
      hosts: "db.example 3306",
      password: "p"
    })
  })

  it.each(["tls=custom", "enabledTLSProtocols=TLSv1.3", "ssl=nonsense"])("refuses %s by name", (param) =>
    expect(() => planMysql({ url: `mysql://db.example/d?${param}` })).toThrow(param.split("=")[0])
  )
})
