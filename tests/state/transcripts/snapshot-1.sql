PRAGMA application_id = 1213428590;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE audit (
	"key" INTEGER NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "audit" VALUES(1,3877167324,'{"id":1,"time":1900000001.0,"user":"","action":"apply_config","detail":"version 1"}');
INSERT INTO "audit" VALUES(2,2247718280,'{"id":2,"time":1900000012.0,"user":"","action":"create_token","detail":"t for root, role admin"}');
INSERT INTO "audit" VALUES(3,2104539779,'{"id":3,"time":1900000013.0,"user":"","action":"enroll","detail":"w1"}');
INSERT INTO "audit" VALUES(4,539271978,'{"id":4,"time":1900000015.0,"user":"","action":"create_reservation","detail":"r on w3"}');
CREATE TABLE blobs (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "blobs" VALUES('e',2325653883,'"{}"');
CREATE TABLE configs (
	"key" INTEGER NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "configs" VALUES(1,487816299,'{"version":1,"config":{"queues":{"normal":{"default":true}},"notify":{"hook":{"url":"http://127.0.0.1/"}}},"time":1900000001.0}');
CREATE TABLE delivered (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "delivered" VALUES('hook',4018020889,'0');
CREATE TABLE enrollments (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "enrollments" VALUES('w1',3979140602,'{"name":"w1","key":"key"}');
CREATE TABLE fair_usage (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "fair_usage" VALUES('["","ann"]',73795812,'{"project":"","user":"ann","value":2.0,"time":1900000008.0}');
CREATE TABLE history (
	"key" INTEGER NOT NULL,
	checksum INTEGER NOT NULL,
	state TEXT,
	user TEXT,
	queue TEXT,
	project TEXT,
	name TEXT,
	parent INTEGER,
	elements INTEGER,
	submitted FLOAT,
	ended FLOAT,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "history" VALUES(1,1170558849,'failed','ann','normal','','true',0,0,1900000006.0,1900000009.0,'{"id":1,"user":"ann","spec":{"command":["true"],"name":"true","queue":"normal"},"state":"failed","submitted":1900000006.0,"attempts":[{"number":1,"started":1900000007.0,"allocation":{"shares":[{"host":"w1","tasks":1,"cpus":1}]},"journals":["j-w1"],"exits":[{"job":1,"attempt":1,"host":"w1","outcome":"exited","exit_code":3,"ran_for":2.0}],"ended":1900000009.0}],"exit_code":3,"reason":"exit code 3","ended":1900000009.0}');
CREATE TABLE jobs (
	"key" INTEGER NOT NULL,
	checksum INTEGER NOT NULL,
	state TEXT,
	user TEXT,
	queue TEXT,
	project TEXT,
	name TEXT,
	parent INTEGER,
	elements INTEGER,
	submitted FLOAT,
	ended FLOAT,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "jobs" VALUES(2,3903225153,'running','ann','normal','','true',0,2,1900000009.0,NULL,'{"id":2,"user":"ann","spec":{"command":["true"],"name":"true","queue":"normal","array":"1-2"},"state":"running","submitted":1900000009.0,"array":{"size":2,"ready":[[4,4]],"counts":{"pending":1,"running":1}}}');
INSERT INTO "jobs" VALUES(3,877012055,'running','ann','normal','','true',2,0,1900000009.0,NULL,'{"id":3,"user":"ann","spec":{"command":["true"],"name":"true","queue":"normal"},"state":"running","submitted":1900000009.0,"attempts":[{"number":1,"started":1900000010.0,"allocation":{"shares":[{"host":"w1","tasks":1,"cpus":1}]},"journals":["j-w1"]}],"parent":2,"index":1}');
INSERT INTO "jobs" VALUES(5,2302465319,'pending','ann','normal','','true',0,0,1900000011.0,NULL,'{"id":5,"user":"ann","spec":{"command":["true"],"name":"true","queue":"normal","after":[{"job":2}]},"state":"pending","submitted":1900000011.0,"env":"e","waits_for":[{"job":2}]}');
CREATE TABLE key_pages (
	"key" INTEGER NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "key_pages" VALUES(1,1302921274,'{"opened":11.0,"lines":"b87e29b788a126fbd4b0366a50f36e 5142a12ce4fe 5+1\n"}');
CREATE TABLE members (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "members" VALUES('c1',3508599122,'{"name":"c1"}');
CREATE TABLE meta (
	"key" INTEGER NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "meta" VALUES(1,2382534083,'{"cluster_id":"cluster","index":15,"term":1,"header":{"entries":15,"time":1900000015.0,"clock":15.0,"steady_time":1900000015.0,"next_id":6,"id_debt":0.0,"config_version":1,"claim":{"number":2,"owner":"scheduler"},"next_key_page":2,"next_audit":5,"next_notice":2,"archived":{"failed":1}},"tallies":{"history":[1,1170558849],"usage_by_second":[2,4305548839],"configs":[1,487816299],"workers":[3,5039517167],"reservations":[1,99569216],"tokens":[1,1823933073],"enrollments":[1,3979140602],"members":[1,3508599122],"fair_usage":[1,73795812],"blobs":[1,2325653883],"audit":[4,8768697361],"notices":[1,1198649170],"delivered":[1,4018020889],"key_pages":[1,1302921274],"jobs":[3,7082702527],"usage_by_quarter":[1,4006334516]}}');
CREATE TABLE notices (
	"key" INTEGER NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "notices" VALUES(1,1198649170,'{"id":1,"time":1900000008.0,"kind":"job_failed","data":{"job":1,"name":"true","user":"ann","queue":"normal","project":"","state":"failed","exit_code":3,"reason":"exit code 3","attempt":1,"host":"w1","elements":null,"submitted":1900000006.0,"started":1900000007.0,"ended":1900000009.0,"mail_user":"","mail_type":""}}');
CREATE TABLE reservations (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "reservations" VALUES('r',99569216,'{"name":"r","start":1900000000.0,"end":1900000999.0,"hosts":["w3"]}');
CREATE TABLE tokens (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "tokens" VALUES('t',1823933073,'{"id":"t","hash":"hash","user":"root","role":"admin","created":1900000012.0}');
CREATE TABLE usage_by_quarter (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	start INTEGER,
	user TEXT,
	project TEXT,
	queue TEXT,
	cpus INTEGER,
	cpu_ms INTEGER,
	gpu_percent INTEGER,
	gpu_percent_ms INTEGER,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "usage_by_quarter" VALUES('001899999900["ann","","normal"]',4006334516,1899999900,'ann','','normal',0,2000,0,0,'[0,2000,0,0]');
CREATE TABLE usage_by_second (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	start INTEGER,
	user TEXT,
	project TEXT,
	queue TEXT,
	cpus INTEGER,
	cpu_ms INTEGER,
	gpu_percent INTEGER,
	gpu_percent_ms INTEGER,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "usage_by_second" VALUES('001900000007["ann","","normal"]',950545593,1900000007,'ann','','normal',1,0,0,0,'[1,0,0,0]');
INSERT INTO "usage_by_second" VALUES('001900000009["ann","","normal"]',3355003246,1900000009,'ann','','normal',-1,0,0,0,'[-1,0,0,0]');
CREATE TABLE work (
	"key" INTEGER NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
CREATE TABLE workers (
	"key" TEXT NOT NULL,
	checksum INTEGER NOT NULL,
	record TEXT NOT NULL,
	PRIMARY KEY ("key")
);
INSERT INTO "workers" VALUES('w1',680891622,'{"name":"w1","facts":{"cpus":4,"mem_mb":8000,"gpus":[{"index":0,"mem_mb":8000},{"index":1,"mem_mb":8000}]},"journal":"j-w1","boot":"boot","since":1900000002.0}');
INSERT INTO "workers" VALUES('w2',313868743,'{"name":"w2","facts":{"cpus":4,"mem_mb":8000,"gpus":[{"index":0,"mem_mb":8000},{"index":1,"mem_mb":8000}]},"journal":"j-w2","boot":"boot","since":1900000003.0}');
INSERT INTO "workers" VALUES('w3',4044756802,'{"name":"w3","facts":{"cpus":4,"mem_mb":8000,"gpus":[{"index":0,"mem_mb":8000},{"index":1,"mem_mb":8000}]},"journal":"j-w3","boot":"boot","since":1900000004.0}');
CREATE INDEX history_by_parent ON history (parent);
CREATE INDEX history_arrays ON history ("key") WHERE elements > 0;
CREATE INDEX history_by_user ON history (user);
CREATE INDEX history_by_name ON history (name);
CREATE INDEX history_by_state ON history (state);
CREATE INDEX history_by_ended ON history (ended);
COMMIT;
